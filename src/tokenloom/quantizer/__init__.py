"""Makes GPTQ folders."""
