openapi: 3.1.0
info: {title: Shop, version: "1"}
webhooks:
  order.placed:
    post:
      summary: You placed an order.
      requestBody:
        content:
          application/json:
            schema:
              type: object
              required: [order, item, quantity, total]
              properties:
                order: {type: integer}
                item: {type: string}
                quantity: {type: integer, minimum: 1}
                total: {type: string, description: In euros}
            example: {order: 7, item: teapot, quantity: 2, total: "49.80"}
