# Educational web pages (Penedo et al., 2024; ODC-By 1.0), from the sample of ten billion tokens.
name: fineweb_edu
hub: HuggingFaceFW/fineweb-edu
hub_config: sample-10BT
