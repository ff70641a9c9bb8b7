"""The HTTP fault proxy: `proxies` is the coordinator's side, and `server` the process itself."""
