"""What `edgesched doctor` looks at. Every check only reads, and contacts only what the settings name."""
