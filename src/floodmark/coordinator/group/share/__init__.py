"""Share groups (KIP-932) at their coordinator: the members, and the stored delivery state."""
