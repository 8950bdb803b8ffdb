"""Who is calling and what they may do, and signing browsers in. Routes, links and commands import this."""
