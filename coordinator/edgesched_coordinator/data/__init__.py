"""Where blobs are kept, copied and prefetched."""
