"""Download and tokenize a corpus: python prepare_data.py [enwik8 | OWNER/NAME | FOLDER]"""

from megatron.commands.data.prepare import main

if __name__ == "__main__":
    main()
