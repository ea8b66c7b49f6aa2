"""A web service for sentence embeddings, whose workers share one copy of the model on a teletensor server.

    teletensor serve &
    export TELETENSOR_URL=grpc://127.0.0.1:50051
    uvicorn --app-dir examples embedding_service.app:app --port 8080 --workers 2
    curl 127.0.0.1:8080/embed -H 'content-type: application/json' -d '{"sentences": ["A cat sits on the mat."]}'

`embedder.py` has all that uses teletensor. docs/deployment.md lists the settings and the limits.
"""
