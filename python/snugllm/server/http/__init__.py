"""The plumbing: sockets, connections, the API key, and bytes on the wire."""
