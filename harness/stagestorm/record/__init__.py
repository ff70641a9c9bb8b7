"""The run folder: its schemas, its writer and its reader."""
