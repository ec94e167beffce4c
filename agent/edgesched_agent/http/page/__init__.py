"""The status page: files that are served as they are, and the figures that they fetch."""

from edgesched_agent.http.page.routes import Page

__all__ = ["Page"]
