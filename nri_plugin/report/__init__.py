"""What the plugin tells people: logs, metrics and the admin socket. It sees only the engine's view."""
