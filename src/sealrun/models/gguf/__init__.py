"""Takes an export to llama.cpp and Ollama, and says where they would prompt it otherwise than training did."""
