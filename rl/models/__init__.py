"""What differs between model families: their files, chat templates, reasoning and tool calls."""
