"""Results for people to read: in a terminal, as HTML, and while they are being computed."""
