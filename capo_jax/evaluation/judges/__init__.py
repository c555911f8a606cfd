"""Attribution by language models and by people."""
