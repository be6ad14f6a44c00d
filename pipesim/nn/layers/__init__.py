"""The layers and losses that users build networks from."""
