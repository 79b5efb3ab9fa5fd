# Short, simple stories (Eldan and Li, 2023; CDLA-Sharing-1.0), from which even a small model learns English.
name: tinystories
hub: roneneldan/TinyStories
