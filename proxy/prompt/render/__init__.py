"""What is done for each request, to turn its messages and tools into a prompt."""
