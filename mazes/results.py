import json
def read_result(path):
    return json.loads(path.read_text())
