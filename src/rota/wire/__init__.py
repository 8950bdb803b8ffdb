"""How rota's processes find each other, and the versioned messages that they exchange."""
