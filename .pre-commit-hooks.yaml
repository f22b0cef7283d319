# Serial, so that one process sees all the files and can follow TorchScript between them.
- id: transpile-check
  name: transpile check
  description: Fails if torch.compile graph breaks can be repaired. Changes nothing.
  entry: transpile check --no-show-refused
  language: python
  types_or: [python, jupyter]
  require_serial: true

- id: transpile-fix
  name: transpile fix
  description: Repairs torch.compile graph breaks by rewriting the source.
  entry: transpile fix
  language: python
  types_or: [python, jupyter]
  require_serial: true
