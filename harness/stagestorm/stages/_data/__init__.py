"""Parts for data: chunks, batches, duplicates, filters and the drift of an index."""

from stagestorm.stages._data.assembler import ChunkAssemblerStage
from stagestorm.stages._data.batch import IdempotentBatchStage
from stagestorm.stages._data.chunk import Chunk, ChunkManifest
from stagestorm.stages._data.chunking import ChunkingStage
from stagestorm.stages._data.drift import DriftDetectorStage
from stagestorm.stages._data.duplicates import DeduplicationStage
from stagestorm.stages._data.filters import FilterValidationStage

__all__ = [
    "Chunk",
    "ChunkAssemblerStage",
    "ChunkManifest",
    "ChunkingStage",
    "DeduplicationStage",
    "DriftDetectorStage",
    "FilterValidationStage",
    "IdempotentBatchStage",
]
