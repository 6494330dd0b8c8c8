"""Images, video and audio in rows: finding their bytes, decoding them, and running the model's processor."""
