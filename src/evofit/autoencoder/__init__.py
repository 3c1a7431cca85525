"""Autoencoders that compress a table, detect its anomalous rows and impute its missing values.

- `estimator` defines `Autoencoder`; `transforms` and `outliers` hold its inference methods.
- `inputs` and `codecs` map a table to a feature matrix and back. `column_roles` finds
  identifiers and absolute time, and `levels` imputes categories with many levels.
- `network` is the model, and `trainers` optimises it from loss values alone.
- `density` holds the models that score and impute rows. They are fitted in closed form.
- `scoring` attributes a score to columns, and `reporting` formats that for reports.
"""
