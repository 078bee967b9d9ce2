openapi: 3.0.3
info: {title: Shop, version: 2024-01-01}
paths: {}
x-webhooks:
  orderPaid:
    post:
      summary: An order was paid, in € or £.
      requestBody:
        $ref: '#/components/requestBodies/OrderPaid'
  category.moved:
    post:
      description: A category moved.
      requestBody:
        content:
          application/json; charset=utf-8:
            schema: {$ref: '#/components/schemas/Category'}
            example: {name: 7}
  file.uploaded:
    post:
      requestBody:
        content:
          application/json:
            schema:
              properties:
                type: &text {type: string}
                data: *text
                name: {<<: *text, pattern: '^(?!\.)'}
              example: {type: pdf, data: AAAA, name: a.pdf}
  ping:
    post: {}
components:
  requestBodies:
    OrderPaid:
      content:
        application/json:
          schema:
            allOf:
              - $ref: '#/components/schemas/Event'
              - properties:
                  type: {enum: [order.paid]}
                  data: {$ref: '#/components/schemas/Order'}
          examples:
            usual: {$ref: '#/components/examples/Paid'}
  examples:
    Paid:
      value:
        type: order.paid
        data: {total: 10.50, day: 2024-05-01, country: NO, note: null}
  schemas:
    Event:
      properties:
        id: {type: string}
        data: {type: object}
    Order:
      required: [total]
      properties:
        total: {type: number, minimum: 0, exclusiveMinimum: true}
        day: {type: string, format: date}
        country: {type: string, enum: [NO, SE], nullable: true}
        note: {type: string, nullable: true}
        category:
          nullable: true
          allOf: [{$ref: '#/components/schemas/Category'}]
    Category:
      type: object
      properties:
        name: {type: string}
        parent: {$ref: '#/components/schemas/Category'}
