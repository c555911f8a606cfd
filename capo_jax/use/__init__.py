"""Using a finished run: its tables, generating, scoring and exporting."""
