"""Read and spool the events of `Hookctl.emit_file`."""
