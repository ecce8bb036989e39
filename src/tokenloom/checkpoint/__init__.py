"""From files to raw metadata and named weights. A format's quirks end here."""
