from torch._inductor.custom_graph_pass import CustomGraphPass


class AddmmActivation(CustomGraphPass):
    def __call__(self, graph):
        pass

    def uuid(self):
        return None
