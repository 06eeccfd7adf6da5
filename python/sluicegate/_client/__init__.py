"""What the transports for outgoing calls share. No HTTP library."""
