"""PyTorch modules, run on the server.

`exporting` asks torch.export for a functional graph, `program` turns that into calls of the table in `aten`,
`mirror` uploads the weights, and `module` runs the calls on them. Only `from_torch` imports this package, or torch.
"""
