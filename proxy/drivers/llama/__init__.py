"""llama.cpp in this process. Only `binding` and `loading` need llama.cpp itself."""
