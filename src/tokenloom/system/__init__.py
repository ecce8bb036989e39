"""All that differs between operating systems: cores, memory, locks, mapping, atomic writes and the terminal."""
