"""Terminal, JUnit, Markdown and HTML output."""
