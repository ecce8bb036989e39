"""Jobs of many prompts, from a file to a file, that resume and that can spread over a Ray cluster."""
