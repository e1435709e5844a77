def libneuronpjrt_path():
    return "libneuronpjrt.so"
