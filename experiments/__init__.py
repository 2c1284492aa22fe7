"""Programs that start the scripts and read their run folders."""
