# cmake -DROOT=src/tensor -DOUTPUT=cuda_source.c -P embed_cuda.cmake: the text that src/tensor/cuda.c gives to NVRTC.
file(READ ${ROOT}/keys.h keys HEX)
file(READ ${ROOT}/sketch.cu kernels HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${keys}${kernels}")
file(WRITE ${OUTPUT} "const unsigned char sc_cuda_source[] = {${bytes}0};\n")
