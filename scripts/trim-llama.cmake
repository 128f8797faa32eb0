# Leaves out llama.cpp's `common` library, which we never load and which is half of the build.
set(LLAMA_BUILD_COMMON OFF)
