"""What the page asks of the server. These routes change with the page, and are no interface for other clients."""
