"""A MkDocs hook that fills the manual's command-line page with each command's `--help`."""

from collections.abc import Iterator

import click

from edgesched_agent.cli.root import _edgesched

MARKER = "<!-- mkdocs puts each command's help here -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    if MARKER not in markdown:
        return markdown
    return markdown.replace(MARKER, "\n".join(sections(_edgesched, "edgesched", None)))


def sections(command: click.Command, name: str, parent: click.Context | None) -> Iterator[str]:
    """One section for the command, and then those of its subcommands."""
    context = click.Context(command, parent, name, terminal_width=96, **command.context_settings)
    yield f"### {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            if subcommand := command.get_command(context, child):
                yield from sections(subcommand, child, context)
