"""What `agent` and `chat` share. It loads LangChain, so they import it only once they run."""
