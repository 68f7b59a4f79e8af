"""Files in any format, to conversations, to tokens and labels."""
