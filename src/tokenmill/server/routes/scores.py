"""POST /score and /rerank, under all their paths. Reranking has the shapes of Jina and Cohere."""

from typing import Annotated, Any

from pydantic import AliasChoices, Field
from starlette.responses import Response

from tokenmill.admission.pairs import list_pairs
from tokenmill.server.fields import BOUNDED
from tokenmill.server.pooling import ScoreFields, score
from tokenmill.server.replies.openai_stream import envelope
from tokenmill.server.routing import TheService, make_router
from tokenmill.server.service import Service
from tokenmill.web.encoding import LongArray
from tokenmill.web.off_loop import body_bytes, off_loop
from tokenmill.web.wire import Json, json_response

router = make_router()

Text = str | dict[str, Any]  # Jina and Cohere also take {"text": ...}
Texts = Text | Annotated[list[Text], BOUNDED]


class ScoreRequest(ScoreFields):
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class RerankRequest(ScoreFields):
    query: Text
    documents: Texts
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True


async def score_pairs(service: Service, body: ScoreRequest) -> Json:
    generation, scores = await score(service, "score-", body, list_pairs(body.text_1, body.text_2))
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]
    return envelope(generation, "list") | {"data": data, "usage": generation.usage()}


async def rerank(service: Service, body: RerankRequest) -> Json:
    pairs = list_pairs(body.query, body.documents)
    generation, scores = await score(service, "rerank-", body, pairs)
    best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]

    def write(index: int) -> Json:
        document = {"document": {"text": pairs[index][1], "multi_modal": None}} if body.return_documents else {}
        return {"index": index, "relevance_score": scores[index]} | document

    results = await off_loop(lambda: LongArray.of(map(write, best_first), run_length=8), body_bytes.get())
    usage = {key: count for key, count in generation.usage().items() if key in ("prompt_tokens", "total_tokens")}
    return {"id": generation.id, "model": generation.model, "usage": usage, "results": results}


@router.post("/score")
@router.post("/v1/score")
async def create_scores(body: ScoreRequest, service: TheService) -> Response:
    return json_response(await score_pairs(service, body))


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def create_ranking(body: RerankRequest, service: TheService) -> Response:
    return json_response(await rerank(service, body))
