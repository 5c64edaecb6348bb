"""Lightning. `steps` are what is recorded, `rehearsal` prepares them before training, and a `fit`
puts them in the place of the strategy's and the precision plugin's own work. `later` and `index`
stand in for what a LightningModule's step does on the host."""
