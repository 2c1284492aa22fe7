"""One run on any environment: its flags, scoring, protocol, files, resuming and video."""
