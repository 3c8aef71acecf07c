"""From files of text to packed sequences, for `load_text`. Read it in this order.

files       Which files hold the text, and their documents as passages.
tokenizer   One interface to bytes, characters and the libraries' tokenizers.
chats       A chat's text, and the parts of it that the assistant says.
tokenising  Passages to tokens, in parallel.
corpus      All the tokens of a location in the cache, and which of them validate.
packing     Which tokens make each sequence.
"""
