"""Which kernels count as communication."""

import pytest
from export_support import made, span
from support import rows

from tapeline.events import Label, Thread

COMMUNICATE = [
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    "void dpsk::ep::internode::dispatch<false, 8, true, 8>(int4*, float*)",
    "void deep_ep::intranode::cached_notify_combine<(int)8>(void **, int *)",
    "void deep_ep::internode_ll::combine<false, 7168, 9>(void*)",
    "void deep_ep::elastic::hybrid_dispatch_impl<8>(ncclDevComm, void*)",
    "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)",
    "void sglang::cross_device_reduce_1stage<__half, 2>(sglang::RankData*)",
    "void (anonymous namespace)::all_reduce_one_shot_push_kernel<float, 8u, true>()",
    "void quickreduce::allreduce_prototype_twoshot<quickreduce::CodecQ8>(half const*)",
    "void <unnamed>::multimem_all_reduce_kernel<c10::BFloat16, (int)16>(T1 *)",
    "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int)",
    "void flashinfer::trtllm_allreduce::twoShotAllReduceKernel<half, 8>()",
    "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>()",
    "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>()",
    "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
    "void mscclpp::executionKernel<half>(int)",
    "kuserbuffers_pushsend",
    "EpDispatchIntraNodeKernel_bf16",
]
COMPUTE = [
    "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(float*)",
    "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
    "void cub::DeviceReduceByKeyKernel<cub::DispatchReduceByKey<long*>>()",
    "void flash_fwd_splitkv_combine_kernel<Flash_fwd_kernel_traits<128>>()",
    "_combined_routing_compute",
    "small_reduce_kernel",
    "void block_all_reduce_sum_kernel<256>(float*)",
    "void softmax<AllReduce<4>>(AllGatherParams)",
    "triton_poi_fused_add_all_reduce_3",
    "all_gather_matmul_kernel",
    "void dpsk::gemm::fp8_gemm_kernel<4096u>()",
    "void cdpsk::ep::CUB_200500::DeviceScanKernel<int>()",
    "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
    "void flashinfer::trtllm_allreduce::rms_norm_kernel<half>()",
    "void tensorrt_llm::kernels::moe_comm::moeA2APrepareDispatchKernel(int*)",
]


@pytest.mark.parametrize("name", COMMUNICATE + COMPUTE)
def test_a_kernel_is_communication_by_its_own_name(name):
    trace = made(
        [span(Label("kernel", name), 0, 100), span(Label("kernel", "gemm"), 20, 80, thread=1)],
        threads=[Thread(0, stream, None, "cuda:0", stream) for stream in (7, 8)],
    )
    found = rows(trace, "select compute_ns, comm_ns, overlap_ns from device_time")
    assert found == [(60, 100, 60) if name in COMMUNICATE else (100, 0, 0)]
