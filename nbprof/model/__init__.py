"""What a profile is, as plain data: its frames, notes, summary and tree of rows."""
