"""The LightningModule, the DataModule and what drives them."""
