"""Makes GGUF files and GPTQ folders."""
