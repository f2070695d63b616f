"""An endpoint: its NIC, the controllers that it calls, and the link inside its server."""
