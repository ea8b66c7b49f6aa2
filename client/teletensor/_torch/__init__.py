"""PyTorch modules, run on the server.

`exporting` asks torch.export for a functional graph, `program` turns that into calls of the table in `aten`, and
`module` holds the weights and runs those calls. Only `from_torch` imports this package, and nothing else imports torch.
"""
