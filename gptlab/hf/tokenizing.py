from gptlab.data.tokenizing import tokenize_examples  # shim
